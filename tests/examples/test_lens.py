import re

import lens
import numpy as np
import pytest

import serrano_py as sr


async def test_the_lens_focuses_a_wave_that_numpy_simulates():
    glass, done = await lens.design(np.array([(110, 50)]), 12, 120)
    gain = lens.brightness(glass)[50, 110] / lens.brightness(np.zeros_like(glass))[50, 110]
    assert done == 12 and gain > 4


async def test_a_timeout_stops_the_design_and_still_gives_a_picture(tmp_path, capsys):
    options = ["--rounds", "1000000", "--timeout", "0.5", "--picture", str(tmp_path / "lens.png")]
    await lens.main(lens.parser().parse_args(options))
    assert re.match(r"After \d{1,3} of 1000000 rounds:\n  \(120, 44\) is", capsys.readouterr().out)
    assert (tmp_path / "lens.png").read_bytes().startswith(b"\x89PNG")
    assert sr.default_scheduler().pending == 0


async def test_a_focus_outside_the_grid_is_refused():
    with pytest.raises(sr.InputError, match="behind the lens"):
        await lens.main(lens.parser().parse_args(["--focus", "-1", "50"]))
