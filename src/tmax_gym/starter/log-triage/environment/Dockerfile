FROM tmax-gym-starter
WORKDIR /app
COPY make_logs.py /app/make_logs.py
RUN python3 make_logs.py && rm make_logs.py
