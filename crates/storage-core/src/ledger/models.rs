//! loom models of the counting protocol.
