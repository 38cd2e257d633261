"""Follows what DataLoaders hand to the script. It never draws from one itself."""

from nbdist.rank.loaders.split_layers import SplitLayerWatch
from nbdist.rank.loaders.watch import LoaderWatch

__all__ = ["LoaderWatch", "SplitLayerWatch"]
