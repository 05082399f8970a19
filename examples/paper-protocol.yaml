# The paper's network under the paper's own protocol: a plain stratified split of recordings.
# A participant can then be in both training and test sets, and the tables say so. ../ablations.yaml
# splits by participant, and is the one to publish from.
name: paper-protocol
data:
  cohort: simulated # or --cohort path/to/ds006110
  labels: [baseline, psilocybin]
  tasks: [meditation, rest]
validation: {folds: 5, inner_folds: 1, group_by: null}
variants:
  - {name: gcn, tasks: [meditation], lr: 5e-4}
  - {name: braingnn, tasks: [meditation], lr: 1e-2}
  - {name: brainnetcnn, tasks: [meditation], lr: 1e-4}
  - {name: late_fusion, tasks: [meditation]}
  - {name: no_gate, tasks: [meditation]}
  - eeg
  - fmri
  - brain_mgf
search: {space: paper}
