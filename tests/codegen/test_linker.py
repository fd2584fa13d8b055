import logging
import sys

import numpy as np
import pytest

from serrano_py.backends.cpu import routines
from serrano_py.cli import main
from serrano_py.codegen import linker
from serrano_py.codegen.builder import Function, module_text
from serrano_py.codegen.target import host
from serrano_py.core.caches import BoundedCache
from serrano_py.core.dtypes import INT64
from serrano_py.core.faults import LinkError
from tests.compiler.checking import model_of, run
from tests.scenes import python


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts a mapping")
def test_code_and_its_constants_may_lie_gibibytes_apart():
    done = python("""
        import mmap
        import numpy as np
        from serrano_py import functions as F

        x = np.ones(64, np.float32)
        F.exp(x)
        pages = [mmap.mmap(-1, 4096) for _ in range(3000)]
        reserved = mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE, 0)
        for index, name in enumerate(["tanh", "log", "sin", "cosh"]):
            pages[500 * (index + 1)].close()  # one page is free on the far side of the reservation
            np.testing.assert_allclose(getattr(F, name)(x), getattr(np, name)(x), rtol=1e-6)
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_call_of_a_missing_function_is_an_error():
    fn = Function("caller", 0, host())
    fn.call_c("no_such_function", INT64)
    with pytest.raises(LinkError, match="no_such_function"):
        linker.Library(module_text([fn]), ["caller"], host())


def test_a_kernel_that_cannot_be_linked_is_reported(monkeypatch, caplog, capsys, tmp_path):
    def unlinkable(*_):
        raise LinkError("its kernel calls something")

    monkeypatch.setattr(routines, "_compiled", BoundedCache(2))
    monkeypatch.setattr(routines, "Library", unlinkable)
    with caplog.at_level(logging.WARNING):
        model = model_of(lambda x: x + 1, (3,))
        assert run(model, np.zeros(3)).tolist() == [1, 1, 1]
        model.save(tmp_path / "model.onnx")
        main(["inspect", str(tmp_path / "model.onnx")])
    assert "slower NumPy code: its kernel calls something" in caplog.text
    assert "Python: its kernel calls something" in capsys.readouterr().out
    caplog.clear()
