"""Many conversions from one manifest, with gates that turn a CI job red."""
