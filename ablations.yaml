# The paper's study: every row of its Tables 1 and 2, and the controls.
# By default it runs on simulated data. For PsiConnect: --cohort path/to/ds006110
name: ablations
data:
  cohort: simulated
  labels: [baseline, psilocybin]
  tasks: [meditation, rest]
  modalities: {eeg: {}, fmri: {}}
# inner_folds: 1 is the paper's protocol. Without it, each network is an ensemble of five.
validation: {folds: 5, inner_folds: 1, group_by: participant, seed: 0}
variants:
  # The published baselines: Table 1 has them for meditation, and each keeps one learning rate.
  - {name: gcn, tasks: [meditation], lr: 5e-4}
  - {name: braingnn, tasks: [meditation], lr: 1e-2}
  - {name: brainnetcnn, tasks: [meditation], lr: 1e-4}
  - {name: late_fusion, tasks: [meditation]}
  - {name: no_gate, tasks: [meditation]}
  - eeg
  - fmri
  - brain_mgf
  - brain_mgf_plus
  # The controls.
  - no_edges
  - linear
  - ridge
  - tangent
  - global_mean
  - chance
settings: {epochs: 100, patience: 8, batch_size: 16}
search: {method: grid, space: {lr: [3e-4, 5e-4]}}
