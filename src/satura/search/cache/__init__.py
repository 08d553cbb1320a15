"""The memo, which keeps each region's outcome on disk so that `RegionSearch` searches it once."""
