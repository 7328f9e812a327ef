# One variant's failure leaves the others to finish, each with its report.
keep-going: true
# Outputs are written atomically, so a killed job can simply run again.
rerun-incomplete: true
# The default scheduler starts a solver for each decision, which costs more than it saves here.
scheduler: greedy
quiet: [host, reason]
