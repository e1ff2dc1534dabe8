def masked_sum(run, kind, number, cohort): raise NotImplementedError  # -> Steps[Gathered]
def check_secure_job(job): raise NotImplementedError
def check_secure_answer(brief, exchange, answer): raise NotImplementedError
def largest_secure_answer(brief, kind): raise NotImplementedError
