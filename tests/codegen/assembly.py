"""Reading the assembly of kernels, for a processor that this one need not be."""

from types import SimpleNamespace

from serrano_py.backends import devices
from serrano_py.backends.cpu import routines
from serrano_py.codegen.linker import machine_code
from serrano_py.core.caches import BoundedCache


def listings_for(target, monkeypatch):
    """A list that gets the assembly of each kernel planned from now on. None of them can run."""
    listings = []

    def compile_only(source, names, target):
        listings.append(machine_code(source, target, assembly=True))
        return SimpleNamespace(address=0)

    monkeypatch.setattr(devices, "host", lambda: target)
    monkeypatch.setattr(routines, "Library", compile_only)
    monkeypatch.setattr(routines, "_compiled", BoundedCache(64))
    return listings
