"""Merging the LoRA adapters that PEFT saves into their base model, as lazy views.

`merging` is the way in. `settings` reads an adapter's config, `tensors` sorts its tensors by what
they are for, `names` finds their places in the base, `updates` fits factors to those places, and
`views` does the arithmetic. `side_files` takes over the adapter's tokenizer.
"""
