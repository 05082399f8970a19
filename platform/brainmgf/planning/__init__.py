"""Plan the fits of a study on its cohort."""
