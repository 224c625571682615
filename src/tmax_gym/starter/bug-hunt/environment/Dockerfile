FROM tmax-gym-starter
WORKDIR /app
COPY make_repo.py /app/make_repo.py
RUN python3 make_repo.py && rm make_repo.py
