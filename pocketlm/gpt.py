from gpt import *  # the wheel replaces this file with ../gpt.py
