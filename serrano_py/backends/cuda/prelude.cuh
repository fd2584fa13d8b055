// The types and the primitives that kernels are written in. They mean what their NumPy forms do.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

constexpr int THREADS = 256, WARP = 32;

// Only for storage: arithmetic is done in f32.
struct f16 {
    u16 bits;
    f16() = default;
    __device__ explicit f16(f32 x) : bits(to_half_bits(x)) {}
    template <class T> __device__ explicit f16(T x) : bits(to_half_bits(f64(x))) {}
    __device__ operator f32() const { return from_half_bits(bits); }
};

__device__ inline i64 thread_number() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

// Takes the last coordinate, along an axis of this length, off a flat index.
__device__ inline i64 peel(i64& index, i64 length) {
    i64 rest = (index | length) >> 32 ? index / length : i64(u32(index) / u32(length));
    i64 coordinate = index - rest * length;
    index = rest;
    return coordinate;
}

// Where a launch reports what is wrong with its data. The kernels after it still run, so whatever
// follows a report must stay inside its tensors.
struct Report {
    u64* record;
    i64 launch;

    __device__ void send(u64 fault, i64 index = 0, i64 length = 0) const {
        if (atomicCAS(record, 0ULL, fault) == 0) {
            record[1] = launch, record[2] = index, record[3] = length;
        }
    }
};

constexpr u64 BAD_INDEX = 2, ZERO_DIVISOR = 3, BAD_CLASS = 5, FAILED_ASSERTION = 6;

// An integer as an i64. One that is too large for that stays too large for any axis.
template <class T> __device__ i64 as_index(T given) {
    return given > 0 && i64(given) < 0 ? 0x7fffffffffffffffLL : i64(given);
}

// The index counted from the front, or -1 if it is out of range.
template <class T> __device__ i64 checked_index(Report report, T given, i64 length) {
    i64 index = as_index(given);
    if (index >= -length && index < length) return index < 0 ? index + length : index;
    report.send(BAD_INDEX, index, length);
    return -1;
}

template <class T> constexpr bool is_signed = T(-1) < T(0);

// A float as an integer: it stops at the type's ends, and NaN gives 0.
template <class T, class F> __device__ T saturated(F x) {
    constexpr T high = T(~0ULL >> (64 - 8 * sizeof(T) + is_signed<T>)), low = T(~high);
    return x != x ? T(0) : x <= F(low) ? low : x >= F(high) ? high : T(x);
}

template <class T> __device__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ T minimum(T a, T b) { return a < b || a != a ? a : b; }

// Integers wrap round, which C promises only for those without a sign.
template <class T> __device__ T negated(T x) { return T(0 - u64(x)); }

template <class T> __device__ T quotient(Report report, T a, T b) {
    if (b == 0) report.send(ZERO_DIVISOR);
    return b == 0 || (is_signed<T> && b == T(-1)) ? negated(a) : T(a / b);
}

template <class T> __device__ T residue(Report report, T a, T b) {
    if (b == 0) report.send(ZERO_DIVISOR);
    return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

// A negative power truncates to 0, unless the base is 1 or -1.
template <class T> __device__ T integer_power(T base, T exponent) {
    bool is_negative = is_signed<T> && i64(exponent) < 0;
    if (is_negative && base != 1 && base != T(-1)) return 0;
    u64 result = 1, square = base;
    for (u64 bits = is_negative ? exponent & 1 : exponent; bits; bits >>= 1, square *= square) {
        if (bits & 1) result *= square;
    }
    return T(result);
}

// A shift by the width or more leaves nothing but the sign.
template <class T> __device__ T shifted_left(T a, T b) {
    return u64(b) < 8 * sizeof(T) ? T(u64(a) << b) : T(0);
}

template <class T> __device__ T shifted_right(T a, T b) {
    return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(is_signed<T> && i64(a) < 0 ? -1 : 0);
}

// The hardware's exponential loses a bit for each doubling of x, but tanh flattens faster.
// Its own tanh has only 11 bits.
__device__ inline f32 fast_tanh(f32 x) {
    return copysignf(1.0f - __fdividef(2.0f, __expf(2.0f * fabsf(x)) + 1.0f), x);
}

// Combiners, on f32, f64, i64 or u64.
struct Sum {
    template <class T> __device__ static T of(T a, T b) { return a + b; }
};
struct Prod {
    template <class T> __device__ static T of(T a, T b) { return a * b; }
};
struct Max {
    template <class T> __device__ static T of(T a, T b) { return maximum(a, b); }
};
struct Min {
    template <class T> __device__ static T of(T a, T b) { return minimum(a, b); }
};

// The total over a team: neighbouring threads, whose number is a power of two. Every thread of the
// block must come here, whether or not its team has anything to do.
template <class Combiner, class T> __device__ T team_total(T x, int team) {
    __shared__ T by_warp[THREADS / WARP];
    for (int distance = 1; distance < team && distance < WARP; distance *= 2) {
        x = Combiner::of(x, __shfl_xor_sync(0xffffffffu, x, distance));
    }
    if (team <= WARP) return x;
    __syncthreads();  // until all have read the total before this one
    if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = x;
    __syncthreads();
    int first = (threadIdx.x & -team) / WARP;
    x = by_warp[first];
    for (int warp = 1; warp < team / WARP; ++warp) x = Combiner::of(x, by_warp[first + warp]);
    return x;
}

