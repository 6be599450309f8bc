from llama import *  # the wheel replaces this file with ../llama.py
