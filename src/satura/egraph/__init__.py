"""Equality saturation of one region. `saturate` applies `rules/*.egg` to its values, `space` and `forms` read the
result, and `extract` takes one term from it for the `choices` that the modelled search makes."""
