# Named search spaces: per model, or `any` for the models not listed.

paper:
  any: {lr: [3e-4, 5e-4]}

wide:
  any: &optimiser
    lr: {low: 1e-4, high: 1e-2, log: true}
    weight_decay: {low: 1e-6, high: 1e-2, log: true}
  mgf:
    <<: *optimiser
    dropout: {low: 0, high: 0.6}
    density: [0.05, 0.1, 0.2, 0.4]
    hidden: [16, 32, 64]
    depth: {low: 1, high: 3}
  plus:
    <<: *optimiser
    dropout: {low: 0, high: 0.6}
    density: [0.05, 0.1, 0.2, 0.4]
    hidden: [8, 16, 32]
  braingnn:
    <<: *optimiser
    dropout: {low: 0.2, high: 0.6}
    density: [0.05, 0.1, 0.2, 0.4]
    hidden: [16, 32, 64]
    pool_ratio: [0.3, 0.5, 0.7]
  brainnetcnn:
    <<: *optimiser
    lr: {low: 2e-5, high: 2e-3, log: true}
    dropout: {low: 0.2, high: 0.6}
    hidden: [16, 32, 64]
  bnt:
    <<: *optimiser
    lr: {low: 2e-5, high: 2e-3, log: true}
    dropout: {low: 0, high: 0.4}
    depth: [1, 2]
    clusters: [4, 10, 100]
