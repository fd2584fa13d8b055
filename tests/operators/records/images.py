"""The operators on signals, images and volumes."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, ndimage

from tests.operators.record import B, Case, Drawn, Record

SIGNALS, IMAGES, VOLUMES = (B, 4, 9), (B, 4, 7, 6), (B, 2, 4, 3, 6)


def windows(x, size, stride, dilation=1):
    """(..., *places, *size) from (..., *lengths)."""
    rank, spans = len(size), [(n - 1) * dilation + 1 for n in size]
    steps = [slice(None, None, step) for step in [stride] * rank + [dilation] * rank]
    return sliding_window_view(x, spans, range(-rank, 0))[(..., *steps)]


def conv(x, w, bias=0, *, num_filters, kernel_size, stride=1, padding=0, dilation=1, groups=1):
    rank = len(kernel_size)
    margin = [(n - 1) // 2 for n in kernel_size] if padding == "same" else [padding] * rank
    padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + [(n, n) for n in margin])
    patches = np.split(windows(padded, kernel_size, stride, dilation), groups, -2 * rank - 1)
    places, taps = "pqr"[:rank], "ijk"[:rank]
    product = functools.partial(np.einsum, f"...c{places}{taps},fc{taps}->...f{places}")
    y = np.concatenate(list(map(product, patches, np.split(w, groups))), -rank - 1)
    return y + np.reshape(bias, (-1, *[1] * rank))


def conv_transpose(
    x, w, bias=0, *, num_filters, kernel_size, stride=1, padding=0, dilation=1, output_padding=0
):
    """Each element of x paints its filters onto the result."""
    lengths = np.array(x.shape[2:])
    whole = (lengths - 1) * stride + (np.array(kernel_size) - 1) * dilation + 1 + output_padding
    y = np.zeros((len(x), num_filters, *whole))
    for tap in np.ndindex(kernel_size):
        first = np.array(tap) * dilation
        painted = map(slice, first, first + (lengths - 1) * stride + 1, [stride] * len(tap))
        y[(..., *painted)] += np.einsum("nc...,cf->nf...", x, w[(..., *tap)])
    start = (whole - lengths * stride) // 2 if padding == "same" else whole * 0 + padding
    end = start + lengths * stride if padding == "same" else whole - padding
    return y[(..., *map(slice, start, end))] + np.reshape(bias, (-1, *[1] * len(whole)))


def convolution(kind, definition, cases, bad):
    def call(*inputs, num_filters, kernel_size, **settings):
        return record.function(*inputs, **settings)

    record = Record(kind, definition, cases, bad, call=call)
    return record


def pool(kind, reduce, batch, kernel_size):
    rank = len(kernel_size)

    def definition(x, kernel_size, stride=None, channels_last=False):
        x = np.moveaxis(x, -1, -rank - 1) if channels_last else x
        y = reduce(windows(x, kernel_size, stride or kernel_size[0]), tuple(range(-rank, 0)))
        return np.moveaxis(y, -rank - 1, -1) if channels_last else y

    cases = [
        Case(batch, kernel_size=(2,) * rank),
        Case((*batch[2:], 3), kernel_size=kernel_size, stride=1, channels_last=True),
    ]
    bad = {
        "padding": Case(batch, kernel_size=2, padding="full"),
        "or a batch of those": Case((*batch, 2), kernel_size=2),
    }
    return Record(kind, definition, cases, bad)


def resize(x, sizes=None, scales=None, mode="nearest", align_corners=False, axes=None):
    axes = range(2, x.ndim) if axes is None else axes
    for axis, given in zip(axes, np.broadcast_to(sizes or scales, len(axes)), strict=True):
        old = x.shape[axis]
        new, step = (given, old / given) if sizes else (int(old * given), 1 / given)
        if mode == "nearest":
            x = x.take((np.arange(new) * step).astype(int), axis)
            continue
        centres = (np.arange(new) + 0.5) * step - 0.5
        places = np.linspace(0, old - 1, new) if align_corners else centres
        shares = np.array([np.interp(places, range(old), unit) for unit in np.eye(old)])
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ shares, -1, axis)
    return x


def grid_sample(x, grid, padding_mode="zeros", align_corners=False):
    lengths, y = np.array(x.shape[2:]), np.zeros((*x.shape[:2], *grid.shape[1:-1]))
    along = (grid[..., ::-1] + 1) / 2
    pixels = np.moveaxis(along * (lengths - 1) if align_corners else along * lengths - 0.5, -1, 1)
    outside = {"zeros": "grid-constant", "border": "nearest"}[padding_mode]
    for n, c in np.ndindex(x.shape[:2]):
        y[n, c] = ndimage.map_coordinates(x[n, c], pixels[n], order=1, mode=outside)
    return y


def space_to_depth(x, blocksize, mode="DCR"):
    places = [x[..., i::blocksize, j::blocksize] for i, j in np.ndindex(blocksize, blocksize)]
    y = np.stack(places, 1 if mode == "DCR" else 2)
    return y.reshape(len(x), x.shape[1] * blocksize**2, *y.shape[3:])


def depth_to_space(x, blocksize, mode="DCR"):
    batch, depth, height, width = x.shape
    y = np.empty((batch, depth // blocksize**2, height * blocksize, width * blocksize), x.dtype)
    y.put(space_to_depth(np.arange(y.size).reshape(y.shape), blocksize, mode), x)
    return y


def stft(x, window, frame_step, onesided=True):
    signal = x @ np.array([1, 1j])[: x.shape[-1]]
    frames = windows(signal, window.shape, frame_step) * window
    spectra = (frames @ linalg.dft(len(window)))[..., : len(window) // 2 + 1 if onesided else None]
    return np.stack([spectra.real, spectra.imag], -1)


#: The second covers 3/4 of the first, and the third 1/4. Between themselves they share 1/3.
BOXES = np.float64([[[0, 0, 4, 4], [0, 0, 4, 3], [0, 0, 2, 2], [7, 7, 9, 9]]])
SCORES = np.float64([[[0.9, 0.8, 0.7, 0.1], [0.3, 0.8, 0.7, 0.9]]])
LIMITS = np.array(3), np.array(0.5)


def survivors(boxes, scores, most, overlap, least=None):
    """Worked out from the comment on `BOXES`."""
    kept = [[0, 2, 3], [3, 1, 2]]
    rows = [(0, c, b) for c in (0, 1) for b in kept[c] if least is None or scores[0, c, b] > least]
    return np.array(rows)


RECORDS = [
    convolution(
        "Conv1D",
        conv,
        [
            Case(SIGNALS, (6, 2, 3), (6,), num_filters=6, kernel_size=(3,), stride=2, groups=2),
            Case((2, 6), (3, 2, 3), num_filters=3, kernel_size=(3,), padding="same"),
        ],
        {
            "takes (channels, length)": Case(IMAGES, (6, 4, 3), num_filters=6, kernel_size=3),
            "for each of (length)": Case(SIGNALS, num_filters=6, kernel_size=3, padding=(1, 2)),
        },
    ),
    convolution(
        "Conv2D",
        conv,
        [
            Case(IMAGES, (6, 2, 3, 2), (6,), num_filters=6, kernel_size=(3, 2), stride=2, groups=2),
            Case((2, 6, 6), (3, 2, 3, 3), num_filters=3, kernel_size=(3, 3), padding="same"),
            Case((2, 6, 6), (3, 2, 2, 2), num_filters=3, kernel_size=(2, 2), dilation=2, padding=1),
        ],
        {"must be (6, 4, 3, 3)": Case(IMAGES, (6, 3, 3, 3), num_filters=6, kernel_size=3)},
    ),
    convolution(
        "Conv3D",
        conv,
        [Case(VOLUMES, (3, 2, 2, 1, 3), (3,), num_filters=3, kernel_size=(2, 1, 3), padding=1)],
        {"must be 3 integers": Case(VOLUMES, num_filters=3, kernel_size=(2, 2))},
    ),
    convolution(
        "ConvTranspose1D",
        conv_transpose,
        [
            Case(SIGNALS, (4, 3, 3), (3,), num_filters=3, kernel_size=(3,), dilation=2),
            Case(SIGNALS, (4, 2, 3), num_filters=2, kernel_size=(3,), stride=2, padding="same"),
        ],
        {
            "must be below the stride": Case(num_filters=3, kernel_size=3, output_padding=1),
            "fixes the lengths": Case(
                num_filters=3, kernel_size=3, stride=2, padding="same", output_padding=1
            ),
        },
    ),
    convolution(
        "ConvTranspose2D",
        conv_transpose,
        [
            Case(
                IMAGES,
                (4, 2, 3, 2),
                (2,),
                num_filters=2,
                kernel_size=(3, 2),
                stride=2,
                padding=1,
                output_padding=1,
            )
        ],
        {"must be (4, 6, 3, 3)": Case(IMAGES, (6, 4, 3, 3), num_filters=6, kernel_size=3)},
    ),
    convolution(
        "ConvTranspose3D",
        conv_transpose,
        [Case(VOLUMES, (2, 3, 2, 1, 2), num_filters=3, kernel_size=(2, 1, 2), stride=2)],
        {"depth, height, width": Case(SIGNALS, (4, 3, 2, 2, 2), num_filters=3, kernel_size=2)},
    ),
    pool("MaxPool1D", np.max, SIGNALS, (3,)),
    pool("MaxPool2D", np.max, IMAGES, (3, 2)),
    pool("MaxPool3D", np.max, VOLUMES, (3, 1, 2)),
    pool("AvgPool1D", np.mean, SIGNALS, (3,)),
    pool("AvgPool2D", np.mean, IMAGES, (3, 2)),
    pool("AvgPool3D", np.mean, VOLUMES, (3, 1, 2)),
    pool("SumPool2D", np.sum, IMAGES, (3, 2)),
    Record(
        "Resize",
        resize,
        [
            Case(IMAGES, scales=2),
            Case(IMAGES, sizes=(4, 9), mode="linear"),
            Case((7, 3), scales=(1.5,), mode="linear", align_corners=True, axes=(0,)),
        ],
        {
            "either sizes or scales": Case(IMAGES),
            "by 3 numbers": Case(IMAGES, sizes=(2, 2, 2)),
            "say which with `axes`": Case((7, 6), scales=2),
            "'nearest', 'linear', 'cubic'": Case(IMAGES, scales=2, mode="area"),
            "not both": Case(IMAGES, scales=2, mode="cubic", align_corners=True, antialias=True),
            "need the mode": Case(IMAGES, scales=2, antialias=True),
        },
    ),
    Record(
        "DepthToSpace",
        depth_to_space,
        [Case((B, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")],
        {"do not fill blocks": Case(IMAGES, blocksize=3), "positive": Case(blocksize=0)},
        integers=True,
    ),
    Record(
        "SpaceToDepth",
        space_to_depth,
        [Case((B, 3, 4, 6), blocksize=2, mode=mode) for mode in ("DCR", "CRD")],
        {"does not divide into blocks": Case(IMAGES, blocksize=2)},
        integers=True,
    ),
    Record(
        "STFT",
        stft,
        [Case((B, 16, 1), (8,), frame_step=3), Case((1, 9, 2), (4,), frame_step=2, onesided=False)],
        {
            "does not fit": Case((B, 6, 1), (8,), frame_step=1),
            "last axis is 1 long": Case((B, 9, 2), (8,), frame_step=1),
        },
    ),
    Record(
        "GridSample",
        grid_sample,
        [
            Case(IMAGES, Drawn((B, 3, 2, 2), -1.3, 1.3)),
            Case(IMAGES, Drawn((B, 1, 4, 2), -1.3, 1.3), padding_mode="border", align_corners=True),
        ],
        {"the grid must have the shape": Case(IMAGES, (B, 3, 2, 3))},
    ),
    Record(
        "NonMaxSuppression",
        survivors,
        [Case(BOXES, SCORES, *LIMITS), Case(BOXES, SCORES, *LIMITS, np.array(0.75))],
        {
            "is an integer": Case(BOXES, SCORES, *LIMITS[::-1]),
            "a limit must have the shape ()": Case(BOXES, SCORES, *LIMITS, (2,)),
        },
    ),
]
