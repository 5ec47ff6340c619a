OPERATIONS = {}


def cycles_of(x):
    return 1
