"""Lossless compression with a lean model, in integers, so that a file decodes on any machine.

`container` has the file's layout, and `pictures` the way in. Only the commands and two functions import this package.
"""
