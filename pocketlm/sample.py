from sample import *  # the wheel replaces this file with ../sample.py
