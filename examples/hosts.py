"""One model over several hosts. Every process runs this same script; hosts.sbatch starts them under Slurm."""

import sys

import jax

from jblend import Engine, Prompt, Sampling

jax.distributed.initialize()  # it finds the other processes through Slurm
engine = Engine.from_pretrained(sys.argv[1], tensor_parallel=jax.device_count())
documents = ["The ferry leaves at noon.", "The bakery opens at six."]
prompt = Prompt(documents=documents, question="When does the ferry leave?")
completion = engine.generate(prompt, Sampling(max_tokens=64))
if jax.process_index() == 0:
    print(completion.text)
