__tmax_status=$?; \command exec </.tmax-gym/next.bash; \builtin source /.tmax-gym/step.bash && \:
