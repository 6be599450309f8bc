from finetune_dpo import *  # the wheel replaces this file with ../finetune_dpo.py
