"""What a conversion writes: binaries, DLCs, EPContext models and reports, by way of the cache."""
