"""A model on a Dask cluster. It needs the extra `dask`."""

from serrano_py.distributed.cluster import ClusterModel

__all__ = ["ClusterModel"]
