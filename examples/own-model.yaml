# A PyG model of your own, tuned with TPE beside the paper's network.
name: own-model
data:
  cohort: simulated
  tasks: [rest]
  modalities: [eeg]
variants:
  - {name: mine, model: "my_models.py:MyNet", density: 0.1}
  - {name: eeg, lr: 5e-4}
  - linear
  - chance
reference: eeg
search:
  method: tpe
  trials: 12
  space:
    lr: {low: 1e-4, high: 1e-2, log: true}
    hops: [1, 2, 3]
