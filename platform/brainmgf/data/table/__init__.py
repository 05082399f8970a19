"""The typed cohort table: column types and roles, participant ids and families."""
