//! Runs a compiled graph.
