"""Many requests in one call: `Model.map`, and what `ClusterModel.map` shares with it."""
