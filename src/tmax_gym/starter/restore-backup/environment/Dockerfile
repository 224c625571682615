FROM tmax-gym-starter
WORKDIR /app
COPY make_backups.py /app/make_backups.py
RUN python3 make_backups.py && rm make_backups.py
