"""Stand-ins for other packages: `from opulate.compat import mindspore_lite`."""
