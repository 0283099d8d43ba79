"""What can be told from run folders: findings, statistics, figures and reports. Nothing in a folder is run."""
