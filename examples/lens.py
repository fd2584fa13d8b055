"""Design a lens that focuses a wave on points of your choice.

A simulation of the wave equation is written as plain NumPy, with assignments. Its gradient, through
every time step, says where to add glass. A timeout stops the design in mid-simulation, and the
picture shows the last round that was finished.
"""

import argparse
import asyncio
import contextlib
from pathlib import Path

import console
from matplotlib.figure import Figure

import serrano_py as sr
import serrano_py.numpy as np
from serrano_py import functions as F
from serrano_py.delegates import Progress

HEIGHT, WIDTH, STEPS = 128, 192, 600
MARGIN, SOURCE, LENS = 16, 20, slice(32, 64)  # columns; the margin absorbs waves all around
WAVELENGTH, SPEED, INDEX = 12, 0.5, 1.5  # in cells, in cells a step, and the glass's refractive one


def damping() -> np.ndarray:
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    inside = np.minimum(np.minimum(rows, rows[::-1]), np.minimum(columns, columns[:, ::-1]))
    return (1 - 0.2 * np.clip(1 - inside / MARGIN, 0, 1) ** 2).astype(np.float32)


def brightness(glass: np.ndarray) -> np.ndarray:
    """The mean square of a plane wave that passes through `glass`, each cell's share of it."""
    speed, kept = np.full((HEIGHT, WIDTH), SPEED, np.float32), damping()
    speed[:, LENS] /= 1 + (INDEX - 1) * glass

    def step(time, state):
        u, velocity, total = state
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        velocity[1:-1, 1:-1] += speed[1:-1, 1:-1] ** 2 * (around - 4 * u[1:-1, 1:-1])
        velocity[1:-1, SOURCE] += 0.25 * np.sin(2 * np.pi * SPEED / WAVELENGTH * time)
        velocity *= kept
        u += velocity
        return u, velocity, total + u * u

    still = tuple(np.zeros_like(speed) for _ in range(3))
    return F.fori_loop(0, STEPS, step, still)[2] / STEPS


def score(glass: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A sum of logarithms, so that no point is left dark for the sake of another."""
    return np.log(brightness(glass)[points[:, 1], points[:, 0]]).sum()


@sr.jit
def improve(glass: np.ndarray, momentum: np.ndarray, points: np.ndarray) -> None:
    """One round of gradient ascent. If it is cancelled, neither array has been written."""
    slope = sr.grad(score)(glass, points)
    momentum[:] = 0.7 * momentum + slope / abs(slope).max()
    np.clip(glass + 0.1 * momentum, 0, 1, out=glass)


async def design(points: np.ndarray, rounds: int, seconds: float) -> tuple[np.ndarray, int]:
    """The lens, and the number of rounds that there was time for."""
    glass = np.full((HEIGHT, LENS.stop - LENS.start), 0.5, np.float32)
    momentum, progress, done = np.zeros_like(glass), Progress("designing", runs=rounds), 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while done < rounds:
                await improve.run_async(glass, momentum, points, delegate=progress)
                done += 1
    return glass, done


def draw(glass: np.ndarray, light: np.ndarray, points: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(light, cmap="inferno"), label="mean square of the wave")
    edges = LENS.start - 0.5, LENS.stop - 0.5, HEIGHT - 0.5, -0.5
    axes.imshow(glass, cmap="Blues", vmin=0, vmax=1, extent=edges)
    axes.scatter(*points.T, s=200, facecolors="none", edgecolors="white")
    axes.set(xlim=(0, WIDTH - 1), title="The wave comes from the left. Dark blue is glass.")
    figure.savefig(path)


async def main(arguments: argparse.Namespace) -> None:
    points = np.array(arguments.focus or [(120, 44), (140, 84)])
    low, high = (LENS.stop, MARGIN), (WIDTH - MARGIN, HEIGHT - MARGIN)
    if (points < low).any() or (points > high).any():
        raise sr.InputError(f"A focus lies behind the lens, between {low} and {high}.")
    glass, done = await design(points, arguments.rounds, arguments.timeout)
    simulate = sr.jit(brightness).run_async
    light, bare = await asyncio.gather(simulate(glass), simulate(np.zeros_like(glass)))
    print(f"After {done} of {arguments.rounds} rounds:")
    for x, y in points:
        print(f"  ({x}, {y}) is {light[y, x] / bare[y, x]:.1f} times as bright as without a lens")
    draw(glass, light, points, arguments.picture)
    print(f"The picture is in {console.one_line(str(arguments.picture))}")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    where = f"a cell of the {WIDTH} x {HEIGHT} grid; repeat it for several"
    add("--focus", type=int, nargs=2, action="append", metavar=("X", "Y"), help=where)
    add("--rounds", type=console.positive, default=60, help="(default: 60)")
    add("--timeout", type=float, default=30, metavar="SECONDS", help="(default: 30)")
    add("--picture", type=console.picture, default=Path("lens.png"), help="(default: lens.png)")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_args()))
