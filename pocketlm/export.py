from export import *  # the wheel replaces this file with ../export.py
