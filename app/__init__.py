"""Source code for an app: a class or C functions around a model, and skeletons of kernels."""
