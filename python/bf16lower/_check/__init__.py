"""Run a function beside its f32 reference, judge the result, and find what is to blame."""
