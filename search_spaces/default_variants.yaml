# The variants of a study that lists none, in order, after one for each modality.
# Those that the cohort cannot have, such as `no_gate` with one modality, are left out.

variants:
  - gcn
  - braingnn
  - brainnetcnn
  - late_fusion
  - no_gate
  - brain_mgf
  - brain_mgf_plus
  - chance
  - linear
  - ridge
  - band_power
  - filter_bank
  - tangent
  - global_mean
  - covariates
  - no_edges
