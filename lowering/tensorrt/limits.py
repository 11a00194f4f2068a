def check_op(op): pass
