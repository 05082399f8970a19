# Simultaneous EEG and fMRI connectivity of 69 participants, temporal lobe epilepsy and controls
# (Wirsich et al. 2024). The data: github.com/jwirsich/eeg-fmri-tle; see docs/cohorts.md.
#   python -m platform.sweep examples/epilepsy.yaml --cohort PATH/epilepsy/cohort.csv
name: epilepsy
data:
  cohort: data/epilepsy/cohort.csv
  labels: [control, epilepsy]
  outcomes: [side] # only patients have one
variants: [eeg, fmri, late_fusion, no_gate, brain_mgf, brain_mgf_plus, chance, linear, global_mean]
validation: {repeats: 3} # one draw of five folds is noisy at this size
