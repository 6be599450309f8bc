from finetune_lora import *  # the wheel replaces this file with ../finetune_lora.py
