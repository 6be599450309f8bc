from evaluate import *  # the wheel replaces this file with ../evaluate.py
