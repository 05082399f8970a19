# Scalp EEG of 14 participants at rest and during mental arithmetic (Zyma et al. 2019), as EDF files.
# The data: PhysioNet, doi:10.13026/C2JQ1P; see docs/cohorts.md.
#   python -m platform.sweep examples/eeg-arithmetic.yaml --cohort PATH/eeg-arithmetic/cohort.csv
name: eeg-arithmetic
data:
  cohort: data/eeg-arithmetic/cohort.csv
  labels: [rest, arithmetic]
  modalities:
    # Rest lasts three minutes and arithmetic one, so without the crop length gives the label away.
    eeg: {crop: [0, 60], band: [1, 40]}
variants: [eeg, brain_mgf_plus, chance, linear, tangent, global_mean, band_power, filter_bank]
reference: eeg
validation: {repeats: 3}
