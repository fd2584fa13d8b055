// CUDA's built-in names, and what hardware.cuh defines, for a C++ compiler on the host.

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct Index { unsigned x; };
extern Index threadIdx, blockIdx;
extern "C" void __syncthreads();

#define OF_ONE(name) extern "C" float name##f(float); extern "C" double name(double);
#define OF_TWO(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
OF_ONE(sqrt) OF_ONE(exp) OF_ONE(expm1) OF_ONE(log) OF_ONE(log1p) OF_ONE(erf) OF_ONE(fabs)
OF_ONE(sin) OF_ONE(cos) OF_ONE(tan) OF_ONE(asin) OF_ONE(acos) OF_ONE(atan)
OF_ONE(sinh) OF_ONE(cosh) OF_ONE(tanh) OF_ONE(asinh) OF_ONE(acosh) OF_ONE(atanh)
OF_ONE(floor) OF_ONE(ceil) OF_ONE(rint) OF_ONE(trunc) OF_TWO(pow) OF_TWO(fmod) OF_TWO(copysign)

inline float __expf(float x) { return expf(x); }
inline float __fdividef(float a, float b) { return a / b; }

inline float from_half_bits(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

template <class T> unsigned short to_half_bits(T x) {
    return __builtin_bit_cast(unsigned short, _Float16(x));
}

template <class T> T atomicCAS(T* address, T expected, T value) {
    T old = *address;
    if (old == expected) *address = value;
    return old;
}

template <class T> void atomicAdd(T* address, T value) { *address += value; }

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
    static T offered[1024];
    offered[threadIdx.x] = x;
    __syncthreads();
    T taken = offered[threadIdx.x ^ distance % 32];
    __syncthreads();
    return taken;
}

// Reads the kernel's arguments as the driver does: each through a pointer, by its own size.
struct InOrder {
    template <class Kernel, class... A> InOrder(Kernel kernel, A... arguments) {
        kernel(arguments...);
    }
};

template <class... A> void call(void (*kernel)(A...), void** pointers) {
    InOrder{kernel, *static_cast<A*>(*pointers++)...};
}

