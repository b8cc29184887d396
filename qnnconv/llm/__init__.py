"""Language models: from a decoder with a KV cache to a bundle of binaries, and from a bundle to text."""
