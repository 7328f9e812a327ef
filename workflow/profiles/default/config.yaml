# One variant's failure leaves the others to finish, each with its report.
keep-going: true
# The default scheduler starts a solver for each decision, which costs more than it saves here.
scheduler: greedy
quiet: [host, reason]
# rules/currency.smk decides what runs, also after a job was killed.
rerun-triggers: [mtime]
ignore-incomplete: true
