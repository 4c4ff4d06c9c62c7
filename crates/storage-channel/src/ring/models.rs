//! loom models of the ring.
