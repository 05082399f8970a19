# ABIDE I: resting fMRI of 634 participants, autism and controls (Di Martino et al. 2014).
# The data: CC200 series from the Preprocessed Connectomes Project; see docs/cohorts.md.
#   python -m platform.sweep examples/abide.yaml --cohort PATH/abide/cohort.csv
name: abide
data:
  cohort: data/abide/cohort.csv
  labels: [control, autism]
variants: [fmri, no_edges, brain_mgf_plus, chance, linear, tangent, global_mean]
reference: fmri
