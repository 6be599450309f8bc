from finetune_sft import *  # the wheel replaces this file with ../finetune_sft.py
