"""Tools for PyTensor graphs: reading their structure, and running them without compiling."""
