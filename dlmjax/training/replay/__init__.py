"""The batch of any step of a run, made again from its workdir."""
