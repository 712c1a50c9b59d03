"""Run configuration: ml-collections at the edge, and checked, frozen settings inside."""
