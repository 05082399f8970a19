# Uncleaned scalp EEG of 40 participants at rest and during arithmetic (SAM 40, Ghosh et al. 2022).
# Does connectivity beat band power? See docs/cohorts.md for the data.
#   python -m platform.sweep examples/eeg-stress.yaml --cohort PATH/eeg-stress/cohort.csv
name: eeg-stress
data:
  cohort: data/eeg-stress/cohort.csv
  labels: [rest, arithmetic]
  modalities:
    eeg: {band: [1, 45]} # the default
variants: [brain_mgf, brain_mgf_plus, chance, linear, ridge, band_power, filter_bank]
validation: {repeats: 5}
