from train import *  # the wheel replaces this file with ../train.py
