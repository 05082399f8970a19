# The built-in variants, written as a study file would. So are each model of models.yaml that
# is not used here, and each modality: brain_mgf on that modality alone.

gcn: {model: mgf, single: true, conv: gcn, depth: 2, activation: relu}
late_fusion: {model: mgf, fusion: concat, compare_to: brain_mgf}
no_gate: {model: mgf, fusion: mean, compare_to: brain_mgf}
brain_mgf: {model: mgf, fusion: gate}
# These overrides keep it as benchmarked when `settings` or a search target the paper's network.
brain_mgf_plus: {model: plus, epochs: 30, hidden: 16, depth: 2, lr: 1e-3}
no_edges: {model: mgf, fusion: gate, edges: none, compare_to: brain_mgf}
